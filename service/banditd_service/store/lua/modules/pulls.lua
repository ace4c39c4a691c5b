-- Makes new decisions: asks the policy or draws an arm, and counts the pull.
local experiment = require('experiment')
local ledger = require('ledger')
local model = require('model')
local policy = require('policy')
local protocol = require('protocol')
local format, random, numerals = string.format, math.random, protocol.numerals

local MANY_ARMS, FIRST_NOTED_ROUND = 100, 32

local settings, share = experiment.settings, experiment.settings.share
local view_for, on_pull, count_pull = model.view, model.on_pull, ledger.pull
math.randomseed(experiment.seed)

local function chosen_in(view, arms)
  experiment.work = experiment.work + #arms * policy.cost
  local candidates = {policy.choose(view, settings.parameters)}
  return candidates, #candidates
end

-- Gives a list that starts with the policy's candidates, and their number. One is drawn by lot.
local candidates_in = policy.index and require('ranking').rank or chosen_in
if settings.arms >= MANY_ARMS and policy.rises_with_t and model.is_ledger then
  candidates_in = require('shortlist')
end

local its_letter = policy.is_random and protocol.BY_RANDOM_POLICY or protocol.BY_POLICY

-- These two give an arm, its token's letter, and the number of candidates, for its propensity.
local function ask_policy(view)
  if view.untried then return view.untried, protocol.BY_POLICY, 1 end
  local candidates, count = candidates_in(view, view.eligible)
  if count == 1 then return candidates[1], its_letter, 1 end
  return candidates[random(count)], protocol.BY_LOT, count
end

local function draw_uniformly(view, urn)
  local arm = urn and urn.draw() or view.eligible[random(#view.eligible)]
  if share == 1 then return arm, protocol.BY_CHANCE, 1 end
  if view.untried then
    return arm, arm == view.untried and protocol.BY_BOTH or protocol.BY_CHANCE, 1
  end
  if policy.is_random then return arm, protocol.BESIDE_RANDOM_POLICY, 1 end
  local candidates, count = candidates_in(view, view.eligible)
  for i = 1, count do
    if candidates[i] == arm then
      return arm, count == 1 and protocol.BY_BOTH or protocol.BESIDE_LOT, count
    end
  end
  return arm, protocol.BY_CHANCE, 1
end

local urn_for = settings.weights and require('weights')
local values_of = settings.attributes and require('contexts').values_of

-- With no chance in its choices, an experiment stays in step with any other that has its counts
-- and its visitors. To find those, the counts are noted each time that the rounds have doubled.
local head, noted_at = experiment.head, FIRST_NOTED_ROUND
while noted_at < head.rounds do noted_at = 2 * noted_at end

local function note_counts()
  local digest = 0
  for arm, pulls in ipairs(ledger.pulls) do
    digest = (digest * 65599 + pulls * 257 + math.floor(ledger.sums[arm] * 16)) % 2 ^ 31
  end
  experiment.set('meta',
    format(protocol.COUNTS_FIELD, noted_at), format(protocol.TIMED, experiment.now, digest))
end

-- From a selection's unit, exclusions and CONTEXT, each of which it may lack, to its token.
return function(unit, excluded, who)
  local values = who and values_of(who)
  local kind = share > 0 and random() < share and 1 or 0
  local view = view_for(excluded and excluded.arms, values)
  local urn = urn_for and urn_for(view.eligible, excluded)
  local arm, letter, among = (kind == 1 and draw_uniformly or ask_policy)(view, urn)
  if head.rounds == noted_at and not (view.outstanding or policy.is_random or share > 0) then
    note_counts()
  end
  local token = among > 2 and letter .. numerals[arm] .. protocol.AMONG .. numerals[among]
    or letter .. numerals[arm]
  if urn then token = token .. format(protocol.CHANCE, urn.chance_of(arm)) end
  if excluded then
    local group = excluded.group()
    kind, token = kind + 2 * group, token .. format(protocol.EXCLUSIONS, group, excluded.listed)
  end
  if values then token = token .. values end
  count_pull(arm, kind, token)
  on_pull(arm, values, kind)
  if unit then
    experiment.set('units', unit,
      format(protocol.DECISION, experiment.stamp, head.rounds, arm, kind, values or ''))
  end
  return token
end
