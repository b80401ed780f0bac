"""Running an unmodified script, and recording parts of it. docs/architecture.md has the plan."""
