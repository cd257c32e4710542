"""The passes that find which blocks a call's masks hide, and list the others."""
