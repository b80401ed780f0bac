"""The `.memprof` format and its migrations. Only this package knows that older versions exist."""
