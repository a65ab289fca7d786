"""The jobs that wait or run, their lanes, and the executors that do them."""
