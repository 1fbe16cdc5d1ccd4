-- Run an extension's script, and log names in the same step if it calls `invalidate()`.
-- KEYS: the five shared keys, then the extension's. ARGV: the five of `announce`, then the extension's.
-- Returns the extension's reply, and the event's ticket if there is one.
local changed = false
local function invalidate() changed = true end

local function extension(KEYS, ARGV)
-- the extension's script
end

local function own(list)
  local rest = {}
  for i = 6, #list do rest[i - 5] = list[i] end
  return rest
end

-- include _clock.lua
-- include _notify.lua
-- include _readers.lua
-- include _announce.lua
local epoch, position, settled = current()
if not epoch then return redis.error_reply('NOEPOCH the namespace has no state') end

-- Redis takes nothing back when a script fails, so what it had changed by then must still be logged.
local ok, reply = pcall(extension, own(KEYS), own(ARGV))
local ticket
if changed then
  redis.call('HDEL', state, '') -- after any write, a full server lets the script go on
  ticket = announce(epoch, position, settled, now_ms())
end
if type(reply) == 'table' and reply.err then return reply end
return ok and {reply or false, ticket} or {err = reply}
