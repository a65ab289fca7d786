"""The pydantic models of the config, their loading, and precedence."""
