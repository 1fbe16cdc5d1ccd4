#!lua flags=allow-oom
-- Wake processes. KEYS: their inboxes. ARGV: the topic.
-- include _ring.lua
for _, inbox in ipairs(KEYS) do ring(inbox, ARGV[1]) end
return 1
