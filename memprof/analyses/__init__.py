"""Questions about an `AllocationTable`. Each returns data, and none draws or prints."""
