"""Pictures of samples as they are cached, and as they come out."""
