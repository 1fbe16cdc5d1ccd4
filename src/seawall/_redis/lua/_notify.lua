local function notify(stream, kind, text)
  -- pcall: a wake-up is only a short cut, and its key may be on the move between shards.
  redis.pcall('XADD', stream, 'MAXLEN', '~', 10000, '*', kind, text)
  redis.pcall('PEXPIRE', stream, 10000)
end
