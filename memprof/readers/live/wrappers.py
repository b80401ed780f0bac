tables_without_members: set[int] = set()
