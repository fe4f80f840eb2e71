"""`kvhome why`: the gateway's diagnosis, run over a request log."""
