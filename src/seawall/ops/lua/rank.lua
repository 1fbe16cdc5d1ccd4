#!lua
-- Add to a ranking, and keep only its top. Running twice counts twice, which is too rare to change a ranking.
-- KEYS: the ranking. ARGV: how many members to keep, for how many seconds, then pairs of a member and its count.
for i = 3, #ARGV, 2 do redis.call('ZINCRBY', KEYS[1], ARGV[i + 1], ARGV[i]) end
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[2], 'NX')
return 1
