"""`prepare_trainer`, for the trainers of transformers and TRL."""
