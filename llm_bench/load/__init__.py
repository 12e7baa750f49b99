"""When to send: the driver, its backlog of prepared requests, and arrival times."""
