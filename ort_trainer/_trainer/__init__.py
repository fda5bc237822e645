"""`ORTTrainer` and what it is made of."""
