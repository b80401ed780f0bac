"""When each allocation starts and ends, where the trace does not say."""
