#!lua flags=allow-oom
-- Wake processes. KEYS: their inboxes. ARGV: the topic.
-- include _notify.lua
for _, inbox in ipairs(KEYS) do notify(inbox, ARGV[1]) end
return 1
