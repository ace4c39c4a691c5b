-- One selection. The item is "-" (anyone), "u<unit>" or "f<arm>" (forced); the answer is a token
-- that serve_answers.py reads.
local decisions_header = string.format('d %s %s', stamp, settings.odds)
local active, untried = nil, 1

-- The policy's choice for this round, and whether chance had no part in it.
local function prefer(round, needed)
  while untried <= #active do
    if pulls[active[untried]] == 0 then return active[untried], true end
    untried = untried + 1
  end
  if policy.random and not needed then return nil, false end
  work = work + #active * policy.cost
  return policy.choose(active, pulls, means, round, settings.alpha), not policy.random
end

-- The arm, 1 if it was drawn uniformly, and the letter from which its propensity follows.
local function draw(round)
  local share = settings.share
  if share == 0 or math.random() >= share then
    local arm, certain = prefer(round, true)
    return arm, 0, certain and 'p' or 'P'
  end
  local arm = active[math.random(#active)]
  if share == 1 then return arm, 1, 'u' end
  local preferred, certain = prefer(round, false)
  return arm, 1, not certain and 'U' or arm == preferred and 'b' or 'u'
end

local function pull(unit)
  active = active or load_active_arms()
  local round = head.rounds + 1
  head.rounds = round
  local arm, uniform, letter = draw(round)
  pulls[arm], changed[arm] = pulls[arm] + 1, true
  rescale(arm)
  local cell = tally(bucket_for_new_decision(), arm, uniform)
  cell[1] = cell[1] + 1
  if unit then units.values[unit] = string.format('%s,%d,%d,%d', stamp, round, arm, uniform) end
  local token = letter .. numerals[arm]
  journal(decisions_header, token)
  return token
end

local function select_arm(item)
  if item == '-' then return settings.halted or pull() end
  if string.sub(item, 1, 1) == 'f' then return item end
  if settings.halted then return settings.halted end

  local unit = string.sub(item, 2)
  local decision = decision_of(unit)
  if decision then
    local arm = tonumber(string.match(decision, '(%d+),%d$'))
    load_arm(arm)
    if is_active[arm] then return 's' .. decision end
  end
  return pull(unit)
end
