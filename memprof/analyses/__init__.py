"""Questions about a `Ledger`. They return DataFrames or frozen objects, and never print or draw."""
