local function ring(inbox, topic)
  -- pcall: a bell is only a short cut, and its key may be on the move between shards.
  redis.pcall('XADD', inbox, 'MAXLEN', '~', 10000, '*', 't', topic)
  redis.pcall('PEXPIRE', inbox, 10000)
end
