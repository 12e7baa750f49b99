"""One launch: the parent's side, the child process that holds the engine, and the messages between them."""
