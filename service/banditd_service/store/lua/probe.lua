-- Fails on a Redis that is read-only or loading, and passes on one that is merely full.
--include shared/even_when_full
return {}
