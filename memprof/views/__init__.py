"""Charts, text, pages and exports. They present the results of analyses, and compute nothing."""
