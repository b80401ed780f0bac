"""Charts, text, pages and exports. They draw what the analyses computed."""
