"""A consumer's I/O. An edge carries out an instruction and answers with an event; it changes no state."""
