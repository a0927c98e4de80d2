"""How several ranks train one model: DDP, FSDP or parameter averaging."""
