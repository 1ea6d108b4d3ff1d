"""A job: its state, its queue of trainings, its folder, and all that touches the Trainer."""
