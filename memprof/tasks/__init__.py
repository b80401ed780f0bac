"""The part of the API that is published as commands and as the pytest marker, not as functions.

Front ends call this and the public names, and so never see a ledger.
"""
