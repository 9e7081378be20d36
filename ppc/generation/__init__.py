"""Generate text after hard or soft prompts, with optional steering."""
