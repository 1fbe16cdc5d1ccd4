#!lua flags=allow-oom
-- Hand a reader lease back. KEYS: the five shared keys. ARGV: reader.
-- include _clock.lua
-- include _notify.lua
-- include _readers.lua
dismiss(ARGV[1])
local epoch = current()
if epoch then confirm(epoch, now_ms()) end
return 1
