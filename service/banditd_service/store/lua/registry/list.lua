-- The names that follow one.
--include shared/registry
local after, count = ARGV[1], ARGV[2]
if not registry.is_complete() then return 'incomplete' end
local from = '(' .. (after == '' and registry.mark or after)
return redis.call('ZRANGEBYLEX', registry.names, from, '+', 'LIMIT', 0, count)
