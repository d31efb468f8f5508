"""The handle, and what each of its calls does."""
