-- One reward. The item is "d<decision>=<reward>", "u<unit>=<reward>" or, for an answer that was
-- no pull, "i<arm>=<reward>"; the answer is a token that serve_answers.py reads.
--include shared/rewarded
local rewards_header = string.format('r %d', now)
local rewarded, late = draft_of(key.rewarded), 0
local bucket_by_stamp = {} -- the decisions of one call share a bucket, and are lost only together

local function receipt(outcome, arm)
  load_arm(arm)
  if not pulls[arm] then return 'n' end -- a failover lost the arm itself
  if outcome == 'L' then late = late + 1 end
  return outcome .. numerals[arm] .. string.format(',%d,%.17g', observations[arm], mean_of(arm))
end

-- Marks the round as rewarded. False if it was already.
local function claim(round)
  local word, bit = math.floor(round / ROUNDS_PER_WORD), 2 ^ (round % ROUNDS_PER_WORD)
  local bits = tonumber(read_draft(rewarded, word) or 0)
  if bits % (2 * bit) >= bit then return false end
  rewarded.values[word] = bits + bit
  return true
end

local function credit(decision, reward_text, known)
  local its_stamp, time, round_text, arm_text, uniform =
    string.match(decision, '^((%d+),%d+),(%d+),(%d+),(%d)$')
  local round, arm = tonumber(round_text), tonumber(arm_text)
  if now >= time + settings.window then return receipt('L', arm) end
  if not bucket_by_stamp[its_stamp] then
    work = work + 40
    if not (known or is_logged(round_text, its_stamp)) then return 'n' end
    bucket_by_stamp[its_stamp] = bucket_of(round)
  end
  if not claim(round) then return receipt('D', arm) end

  local reward = tonumber(reward_text)
  load_arm(arm)
  observations[arm], sums[arm], changed[arm] = observations[arm] + 1, sums[arm] + reward, true
  rescale(arm)
  local cell = tally(bucket_by_stamp[its_stamp], arm, uniform == '1' and 1 or 0)
  cell[2], cell[3], cell[4] = cell[2] + 1, cell[3] + reward, cell[4] + reward * reward
  head.events = head.events + 1
  journal(rewards_header, round_text .. ',' .. arm_text .. ',' .. reward_text)
  return receipt('R', arm)
end

local function report_reward(item)
  local kind, target, reward_text = string.match(item, '^(.)([^=]*)=(.*)$')
  if kind == 'd' then return credit(target, reward_text, false) end
  if kind == 'i' then return receipt('I', tonumber(target)) end
  local decision = decision_of(target)
  return decision and credit(decision, reward_text, true) or 'I'
end
