"""Running a script so that it changes nothing outside a scratch folder. No torch is needed.

Two layers do that. The kernel refuses every write outside the folder (`read_only.py`), which is
what makes it safe. A supervisor process traces the script's system calls and points them at copies
in the folder (`supervisor.py`), which is what lets the script run as usual.
"""
