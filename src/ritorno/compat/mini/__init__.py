"""The dialect of the MiniReturnn fork, translated into an ordinary config. docs/mini-returnn.md describes it."""
