-- Which decisions have a reward: one bit a round, in words that a Lua number holds exactly.
local ROUNDS_PER_WORD = 48
