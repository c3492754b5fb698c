-- What a worker does with one job: claim it, then finish it or give it back.
-- Each begins with a removal, after which Redis lets a script go on even when memory is full.

-- The place and the job of the message that a queue delivers next.
local function next_message(queue)
  local message = redis.call('LINDEX', queue, -1)
  if not message then return '+inf' end
  return string.match(string.gsub(message, '\\/', '/'), '"id": ?"(%-?%d+) ([^"]*)"')
end

-- Spares workers the messages of a cancelled batch.
local function drop_stale_messages(queue)
  for _ = 1, CHUNK do
    local _, id = next_message(queue)
    if not id or is_queued(id, load_job(id)) then return end
    redis.call('RPOP', queue)
    redis.call('ZREM', queue .. ':places', id)
  end
end

local function move(id, from, to)
  local batch, index = split(id)
  if index ~= SUMMARY then
    count(batch, from, -1)
    count(batch, to, 1)
  end
end

local function is_held(job, token)
  return job and job.state == 'running' and job.token == token
end

-- Nothing for a duplicate message.
function operations.claim(call)
  local id, job = call.job, load_job(call.job)
  if not job then return nil end
  if is_queued(id, job) then
    redis.call('ZREM', job.queue .. ':places', id)
    redis.call('ZREM', DUE, id)
    job.state, job.token, job.worker, job.attempts = 'running', call.token, call.worker, job.attempts + 1
    save_job(id, job)
    move(id, 'queued', 'running')
  elseif not is_held(job, call.token) then
    drop_stale_messages(job.queue)
    return nil
  end
  redis.call('ZADD', LEASES, now + call.lease, id)
  local batch, index = split(id)
  return {
    batch = field(batch, 'record'),
    job = redis.call('HGET', key(batch, 'jobs'), index) or cjson.null,
    crashes = job.crashes,
    outages = job.outages,
  }
end

-- False if the holder must stop.
local function renew(id, token, lease)
  local job = load_job(id)
  if not is_held(job, token) then return false end
  redis.call('ZREM', LEASES, id)
  redis.call('ZADD', LEASES, now + lease, id)
  return not is_cancelled(id, job)
end

function operations.renew(call)
  return renew(call.job, call.token, call.lease)
end

local function end_batch(batch, outcome)
  redis.call('HSET', key(batch), 'state', 'ended')
  if outcome.cause then redis.call('HSET', key(batch), 'summary_error', outcome.cause) end
  redis.call('LPUSH', key(batch, 'ended'), 1)
  each_key(batch, 'EXPIRE', field(batch, 'keep'))
end

local function finish(id, job, encoded)
  local batch, index = split(id)
  local outcome = cjson.decode(encoded)
  redis.call('ZREM', LEASES, id)
  job.state = outcome.state
  save_job(id, job)
  if index == SUMMARY then return end_batch(batch, outcome) end

  redis.call('HSET', key(batch, 'outcomes'), index, encoded)
  move(id, 'running', outcome.state)
  if outcome.state == 'failed' then redis.call('SADD', key(batch, 'failed'), index) end
  if outcome.skipped then count(batch, 'skipped', 1) end
  if outcome.figures then count(batch, outcome.figures.verified and 'verified' or 'unverified', 1) end
  summarize_if_over(batch)
end

-- False if the job has passed to another holder, whose outcome is the one that counts.
function operations.finish(call)
  local job = load_job(call.job)
  if is_held(job, call.token) then finish(call.job, job, call.outcome) end
  return job and job.token == call.token
end

local function give_back(id, job, delay)
  redis.call('ZREM', LEASES, id)
  job.token = nil
  if is_cancelled(id, job) then return finish(id, job, '{"format":1,"state":"cancelled"}') end
  job.state = 'queued'
  move(id, 'running', 'queued')
  if delay > 0 then
    save_job(id, job)
    redis.call('ZADD', DUE, now + delay, id)
  else
    publish_again(id, job)
  end
end

function operations.give_back(call)
  local job = load_job(call.job)
  if is_held(job, call.token) then
    job.crashes, job.outages = call.crashes, call.outages
    give_back(call.job, job, call.delay)
  end
end
