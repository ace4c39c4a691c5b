-- Carries a model over a change, which keeps what it has learnt. Its twin is in
-- stats/verification.py. It writes only through experiment.set.
local experiment = require('experiment')

-- Takes a table with:
--
--   settings    those of serve.lua, after the change, but with the number of arms before it
--   steers      whether the policy, a parameter or the half-life changes
--   half_life   0 for none
--   starts      whether the counts have not faded so far, and will
--   noise       of the rewards so far, if their squares have not been kept, and will be
--   new_arm     its number, if one is added
--
-- Says whether the model has a memory that it no longer needs.
return function(change)
  local settings = change.settings
  experiment.settings = settings
  if change.steers then experiment.set('meta', 'steered_at', experiment.head.rounds) end
  if not (settings.fades or settings.needs_spread) then return experiment.key.model ~= nil end

  local ledger, model = require('ledger'), require('model')
  local faded = settings.fades and require('faded')
  if change.starts then
    ledger.load_active_arms()
    for arm = 1, settings.arms do
      faded.start(arm, ledger.pulls[arm], ledger.observations[arm], ledger.sums[arm])
    end
  end
  if change.noise then model.start(change.noise) end
  if faded and change.new_arm then faded.start(change.new_arm, 0, 0, 0) end
  if faded then require('memory').set_half_life(change.half_life) end
  model.save()
  return false
end
