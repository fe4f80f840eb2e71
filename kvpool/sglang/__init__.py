"""The pool's back end for SGLang's HiCache. Only `backend` imports SGLang."""
