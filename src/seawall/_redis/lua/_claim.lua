-- Ask to load a variant. Returns a verdict, the name's stamp, what is left of its lag mark, and the entry if the
-- verdict is 'stored', or the lease's token and its age if it is 'busy'.
-- ARGV from `first`: the variant, the token, the start of an entry that is of no use.
-- A lease is "DEADLINE/START TOKEN", and a token starts with its process's 16 characters.
local function claim(key, first, random, time)
  -- In ms, as FILL_LEASE and CLAIM_KEPT in ports.py. Redis is slow to print a number, so an argument is given as text.
  local LEASE, KEPT = 2000, '10000'
  local variant, token, seen = ARGV[first], ARGV[first + 1], ARGV[first + 2]
  local fields = redis.call('HMGET', key, 's', 'e' .. variant, 'l' .. variant, 'm')
  local stamp, entry, now = fields[1] or new_stamp(random, time), fields[2], now_ms(time)
  local lag = tonumber(fields[4]) and fields[4] - now or false

  if entry and entry ~= '' and string.sub(entry, 1, 16) ~= seen then return {'stored', stamp, lag, entry} end

  local process, deadline, start, holder = string.sub(token, 1, 16)
  if fields[3] then deadline, start, holder = string.match(fields[3], '^(%d+)/?(%d*) (.+)$') end
  -- A process's own flights keep its callers apart, so it never waits for itself. That also makes a repeat safe.
  if deadline and tonumber(deadline) > now and string.sub(holder, 1, 16) ~= process then
    if holder == 'pass' then return {'pass', stamp, lag, false} end
    local waiters = redis.call('HGET', key, 'w' .. variant) or ''
    if not string.find(waiters, process, 1, true) and #waiters < 17000 then
      redis.call('HSET', key, 'w' .. variant, waiters .. process .. ' ')
    end
    return {'busy', stamp, lag, {holder, now - (tonumber(start) or 0)}}
  end

  redis.call('HSET', key, 's', stamp, 'l' .. variant, string.format('%d/%d ', now + LEASE, now) .. token)
  if fields[1] or fields[4] then keep(key, KEPT) else redis.call('PEXPIRE', key, KEPT) end
  return {'won', stamp, lag, false}
end
