"""Values and decisions shared by every layer. Nothing here talks to a server or a store."""
