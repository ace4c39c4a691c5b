-- Ends the script unless the experiment is whole and, if ARGV[1] is an etag, unchanged since.
-- No key is ever empty, so one that is absent was lost.
--include shared/keys
local present = redis.call('EXISTS', unpack(KEYS))
if present == 0 then return 'missing' end
if present < #KEYS or not stored[1] then return 'damaged' end
if ARGV[1] ~= '' and ARGV[1] ~= stored[2] then return 'stale' end
