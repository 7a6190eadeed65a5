"""The primitives, and the two kernel sets that run them: batched torch ops and fused CPU loops."""
