-- The counts are one string with a record of fixed width for each arm, so that a script can reach
-- one arm directly, and parse thousands in a single call to cjson.
local RECORD = '%d,%15d,%15d,%24.17g,' -- active, pulls, observations, sum of rewards
local RECORD_BYTES = 59 -- luacheck: ignore 211
