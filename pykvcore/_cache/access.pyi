# Its functions are C-level, for the other compiled modules.
