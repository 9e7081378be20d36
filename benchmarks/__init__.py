"""ppc measured beside its rivals. docs/results.md has the commands and the current figures."""
