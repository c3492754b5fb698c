-- The ledger is one script: this file, then the files that add to `operations`.
-- Every operation is atomic, and may be repeated when its answer was lost.
--
-- burnish:batch:ID            hash  the batch's record, state and counts
-- burnish:batch:ID:jobs       hash  index -> job record
-- burnish:batch:ID:progress   hash  index -> state, queue, token and setbacks
-- burnish:batch:ID:outcomes   hash  index -> outcome
-- burnish:batch:ID:failed     set   indexes
-- burnish:batch:ID:ended      list  not empty once the summary is stored; `wait` blocks on it
-- QUEUE                       list  Celery's messages; their places ascend from the end that is consumed
-- QUEUE:places                zset  queued job -> the place of its message

local BATCHES = 'burnish:batches'       -- zset: batch -> when it was opened
local SUBMITTING = 'burnish:submitting' -- zset: batch -> the end of its producer's lease
local LEASES = 'burnish:leases'         -- zset: running job -> the end of its lease
local DUE = 'burnish:due'               -- zset: queued job without a message -> when to publish one
local SUMMARY = 'summary'               -- the index of a batch's last job
local CHUNK = 1000                      -- bounds the time for which one call keeps Redis busy

local operations = {}

local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

local function key(batch, part)
  return 'burnish:batch:' .. batch .. (part and ':' .. part or '')
end

local function field(batch, name)
  return redis.call('HGET', key(batch), name)
end

local function count(batch, name, change)
  redis.call('HINCRBY', key(batch), name, change)
end

local function expired(zset)
  return redis.call('ZRANGEBYSCORE', zset, '-inf', now, 'LIMIT', 0, CHUNK)
end

local function each_key(batch, command, ...)
  redis.call(command, key(batch), ...)
  for _, part in ipairs({'jobs', 'progress', 'outcomes', 'failed', 'ended'}) do
    redis.call(command, key(batch, part), ...)
  end
end

-- A job's id is BATCH/INDEX.
local function split(id)
  return string.match(id, '^([^/]*)/?(.*)$')
end

local function load_job(id)
  local batch, index = split(id)
  local stored = redis.call('HGET', key(batch, 'progress'), index)
  return stored and cjson.decode(stored)
end

local function save_job(id, job)
  local batch, index = split(id)
  redis.call('HSET', key(batch, 'progress'), index, cjson.encode(job))
end

-- Cancelling starts a new round, which ends all the jobs of earlier rounds without touching any.
local function is_cancelled(id, job)
  return job.round < tonumber(field((split(id)), 'round'))
end

local function is_queued(id, job)
  return job and job.state == 'queued' and not is_cancelled(id, job)
end

-- Writes a message of Celery's protocol 2 in Kombu's envelope. That happens here, and not through
-- Celery's producer, so that a job is never recorded without being published, or the other way round.
local function publish(id, queue, ahead)
  local place = redis.call('INCR', 'burnish:published') * (ahead and -1 or 1)
  local tag = string.format('%d %s', place, id)
  redis.call('ZADD', queue .. ':places', place, id)
  redis.call(ahead and 'RPUSH' or 'LPUSH', queue, cjson.encode({
    body = cjson.encode({{id}, {}, cjson.null}),
    ['content-type'] = 'application/json',
    ['content-encoding'] = 'utf-8',
    headers = {task = 'burnish.job', id = tag},
    properties = {delivery_tag = tag, delivery_info = {exchange = '', routing_key = queue}},
  }))
end

-- Puts a job that has had its turn ahead of the whole backlog.
local function publish_again(id, job)
  job.queue = string.gsub(job.queue, ':urgent$', '') .. ':urgent'
  save_job(id, job)
  publish(id, job.queue, true)
end

local function new_job(batch, queue)
  local round = tonumber(field(batch, 'round'))
  return {state = 'queued', queue = queue, round = round, attempts = 0, crashes = 0, outages = 0}
end

-- Whatever may have ended a batch calls this.
local function summarize_if_over(batch)
  local state, queued, running = unpack(redis.call('HMGET', key(batch), 'state', 'queued', 'running'))
  if state == 'running' and queued == '0' and running == '0' then
    redis.call('HSET', key(batch), 'state', 'summarizing')
    publish_again(batch .. '/' .. SUMMARY, new_job(batch, 'burnish:cpu'))
  end
end
