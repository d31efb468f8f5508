"""The values that all actors share, and the rules that belong to no single one."""
