local function notify(inbox, topic)
  -- pcall: a notification is only a short cut, and its key may be on the move between shards.
  redis.pcall('XADD', inbox, 'MAXLEN', '~', 10000, '*', 't', topic)
  redis.pcall('PEXPIRE', inbox, 10000)
end
