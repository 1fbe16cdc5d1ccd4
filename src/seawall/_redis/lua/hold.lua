#!lua flags=allow-oom
-- List a holder for names. KEYS: the home keys. ARGV and the reply: those of `hold`.
-- include _clock.lua
-- include _stamp.lua
-- include _state.lua
-- include _mark.lua
-- include _changes.lua
-- include _hold.lua
return hold(1, redis.call('TIME'), false)
