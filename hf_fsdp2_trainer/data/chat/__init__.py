"""Raw rows to conversations, and conversations to labelled tokens."""
