"""What budgets and a full disk take beyond what the rules do."""
