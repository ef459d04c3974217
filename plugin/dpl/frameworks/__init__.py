"""dpl inside Hugging Face's Trainer and Lightning. Each subpackage imports its own framework."""
