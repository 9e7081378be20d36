"""Hard and soft prompts: their files, their details, and their conversion to a KV cache."""
