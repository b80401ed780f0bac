"""All that memprof knows of torch by name. No operator or scope is named elsewhere."""
